"""Networks whose nodes are all probability tables: exact inference, EM and structural EM."""
