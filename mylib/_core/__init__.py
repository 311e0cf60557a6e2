"""Types, argument checks, the dtype policy and numerics that everything else shares."""
