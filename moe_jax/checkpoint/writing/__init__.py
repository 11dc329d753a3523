"""What this package writes, and reads back: exported models, PEFT adapters and training checkpoints."""
