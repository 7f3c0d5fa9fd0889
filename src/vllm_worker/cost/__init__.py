"""Speed, the bill, and the offers that they rank."""
