"""Programs that use mylib. The benchmarks and the tests import them too."""
