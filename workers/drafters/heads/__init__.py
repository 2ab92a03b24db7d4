"""What the trained heads share. A head is a drafter that reads the target's hidden states."""
