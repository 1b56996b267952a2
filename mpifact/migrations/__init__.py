"""Convert the files of earlier releases to the current format. No other package has knowledge of those formats."""
