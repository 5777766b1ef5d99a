"""What a policy is, and the default one."""
