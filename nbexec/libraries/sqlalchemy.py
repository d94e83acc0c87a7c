"""SQLAlchemy completes a mapped class at the first query, so each process must keep its own."""

NOT_CARRIED = r"sqlalchemy\.(util\.langhelpers\._creation_order|orm\.clsregistry\._registries)"
SELF_MADE = r"sqlalchemy\.orm\.(?!session\.|scoping\.|decl_api\.)"
