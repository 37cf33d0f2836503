"""semel has no models. Django tells only an app with this module that `migrate` is running."""
