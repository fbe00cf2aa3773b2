"""What may leave a site. No other package withholds a number."""
