from alembic import op

revision = "indexed"
down_revision = "created"


def upgrade():
    with op.get_context().autocommit_block():
        op.execute("ALTER TYPE size ADD VALUE 'huge'")
        op.create_index("items_name", "items", ["name"], postgresql_concurrently=True)


def downgrade():
    with op.get_context().autocommit_block():
        op.drop_index("items_name", postgresql_concurrently=True)
