"""Pure rules: a profile and the evidence of a transaction give a verdict on its commit."""
