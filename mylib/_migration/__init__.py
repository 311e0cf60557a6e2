"""Carrying an optimizer's state over to other parameters, another optimizer or a later release."""
