from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("shop", "0001_created"),)
    operations = (AddIndexConcurrently("Item", models.Index(fields=["name"], name="item_name")),)
