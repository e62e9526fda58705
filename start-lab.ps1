<#
.SYNOPSIS
Sets up .venv if needed, starts the lab and opens the browser. Options go to serve_lab.py.

.EXAMPLE
.\start-lab.ps1 --map 'C:\My maps\de_dust2.nav' --port 8800
#>

function Find-File([string[]] $Names) {
    $Names | ForEach-Object { Join-Path $PSScriptRoot $_ } |
        Where-Object { Test-Path -LiteralPath $_ -PathType Leaf } | Select-Object -First 1
}

function Find-SystemPython {
    foreach ($name in 'python', 'py', 'python3') {
        if (Get-Command $name -CommandType Application -ErrorAction SilentlyContinue) {
            # The name may belong to Python 2, or to the placeholder of the Windows Store.
            & $name -c 'import venv' *> $null
            if ($LASTEXITCODE -eq 0) { return $name }
        }
    }
}

$venvPythons = '.venv/Scripts/python.exe', '.venv/bin/python'
$gpuPythons = 'python-gpu.exe', '.venv/Scripts/python-gpu.exe'

$python = Find-File $venvPythons
if (-not $python) { $python = Find-SystemPython }
if (-not $python) {
    [Console]::Error.WriteLine('error: found no Python; install 3.14 from python.org')
    exit 2
}

& $python (Join-Path $PSScriptRoot 'scripts/start.py') setup base
if ($LASTEXITCODE -ne 0) { exit $LASTEXITCODE }

$python = Find-File ($gpuPythons + $venvPythons)
# As under start.py, the lab installs torch when it needs it, such as to prepare a new brain.
$env:DECISION_LAB_AUTO_INSTALL = '1'
# --open comes first, so that a --no-open among the options wins.
try { & $python (Join-Path $PSScriptRoot 'scripts/serve_lab.py') --open @args }
finally { $env:DECISION_LAB_AUTO_INSTALL = $null }
exit $LASTEXITCODE
