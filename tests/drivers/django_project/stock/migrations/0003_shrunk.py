from django.db import migrations


class Migration(migrations.Migration):
    dependencies = (("stock", "0002_grown"),)
    operations = (migrations.RemoveField("Part", "shelf"),)
