"""Makes every choice about a kernel's loops, and prints nothing."""
