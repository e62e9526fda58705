"""The RL simulations: environments, training and portable actors."""
