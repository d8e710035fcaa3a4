"""The data behind layers: lazy arrays, spatial indices and colours. No Qt is used here."""
