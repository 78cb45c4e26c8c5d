"""Fails at its last step."""

import sqlalchemy as sa
from alembic import op

revision = "broken"
down_revision = "indexed"


def upgrade():
    op.add_column("items", sa.Column("price", sa.Integer))
    op.execute("UPDATE items SET name = upper(name)")
    op.alter_column("items", "price", nullable=False)
