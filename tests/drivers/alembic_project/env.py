from alembic import context
from sqlalchemy import NullPool, create_engine

engine = create_engine(context.config.attributes["url"], poolclass=NullPool)
with engine.connect() as connection:
    context.configure(connection, transaction_per_migration=True)
    with context.begin_transaction():
        context.run_migrations()
