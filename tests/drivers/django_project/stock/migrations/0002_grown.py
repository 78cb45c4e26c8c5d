from django.contrib.postgres.functions import RandomUUID
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("stock", "0001_created"),)
    operations = (
        migrations.AddField("Part", "count", models.IntegerField(default=0, db_index=True)),
        migrations.AddField("Part", "code", models.UUIDField(db_default=RandomUUID())),
        migrations.AlterField("Part", "name", models.CharField(max_length=50)),
    )
