"""The model APIs. To add one, subclass `base.Provider` in a new module and list it in `registry.PROVIDERS`."""
