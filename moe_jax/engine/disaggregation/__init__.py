"""Prefill instances that compute prompts for a decode instance, in this process or in others."""
