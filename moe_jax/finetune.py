"""`python -m moe_jax.finetune`."""

from moe_jax.commands import cli, finetune

if __name__ == "__main__":
    finetune.quiet_failed_saves()
    cli.run(finetune.main)
