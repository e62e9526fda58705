// The WebSocket to the lab's server, with reconnection and a heartbeat.
"use strict";

const RECONNECT_DELAY_MS = 1000;
const HEARTBEAT_INTERVAL_MS = 1000;
// Counted in heartbeats, not seconds, because a browser delays the timers of a hidden tab.
const MAX_MISSED_HEARTBEATS = 3;

class Connection {
  isReady = false;
  #socket;
  #handlers;
  #missedHeartbeats = 0;
  #binaryPayload = null;

  /**
   * `handlers` has a function for each message type, which also gets the preceding binary message,
   * and the functions `close(reason)` and `stall(isStalled)`.
   */
  constructor(handlers) {
    this.#handlers = handlers;
    this.#openSocket();
    setInterval(() => this.#sendHeartbeat(), HEARTBEAT_INTERVAL_MS);
  }

  send(type, fields = {}) {
    if (this.isReady) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #openSocket() {
    this.#socket = new WebSocket(`ws://${location.host}/walks`);
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onmessage = ({ data }) => {
      this.isReady = true;
      this.#resetHeartbeat();
      if (data instanceof ArrayBuffer) this.#binaryPayload = data;
      else {
        const message = JSON.parse(data);
        this.#handlers[message.type]?.(message, this.#binaryPayload);
      }
    };
    this.#socket.onclose = ({ reason }) => {
      this.isReady = false;
      this.#resetHeartbeat();
      this.#handlers.close(reason);
      setTimeout(() => this.#openSocket(), RECONNECT_DELAY_MS);
    };
  }

  #sendHeartbeat() {
    if (!this.isReady) return;
    if (this.#missedHeartbeats === 0) this.send("ping");
    if (this.#missedHeartbeats === MAX_MISSED_HEARTBEATS) this.#handlers.stall(true);
    this.#missedHeartbeats++;
  }

  #resetHeartbeat() {
    if (this.#missedHeartbeats > MAX_MISSED_HEARTBEATS) this.#handlers.stall(false);
    this.#missedHeartbeats = 0;
  }
}
