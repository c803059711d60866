"""Reports as HTML. Only this package needs the `notebook` extra, so nothing imports it until it is used."""
