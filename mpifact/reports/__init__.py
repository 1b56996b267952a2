"""Model explanations, the HTML report and exports."""
