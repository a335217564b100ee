"""`mixr tune`: time each kernel's candidate schedules, and keep the fastest one that is right."""
