"""What the tests share. The oracle here runs programs in real Paddle and never imports meshpass."""
