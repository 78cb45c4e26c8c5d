from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Part",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("name", models.CharField(max_length=5)),
                ("shelf", models.TextField()),
            ],
        ),
        migrations.RunSQL("INSERT INTO stock_part (name, shelf) VALUES ('bolt', 'top')"),
    )
