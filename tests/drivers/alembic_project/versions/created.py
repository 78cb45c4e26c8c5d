import sqlalchemy as sa
from alembic import op

revision = "created"
down_revision = None


def upgrade():
    items = op.create_table(
        "items",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("size", sa.Enum("small", "large", name="size")),
    )
    op.bulk_insert(items, [{"id": 1, "name": "bolt"}, {"id": 2, "name": "nut"}])


def downgrade():
    op.drop_table("items")
    op.execute("DROP TYPE size")
