from django.db import migrations, models


def stock(apps, _schema_editor):
    item = apps.get_model("shop", "Item")
    item.objects.bulk_create([item(name="bolt"), item(name="nut")])


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Item", [("id", models.BigAutoField(primary_key=True)), ("name", models.TextField())]
        ),
        migrations.RunPython(stock, migrations.RunPython.noop),
    )
