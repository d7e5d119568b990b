"""The rules that label a run. `analysis.findings` lists them."""
