from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("distlock", "0003_outbox_message"),
    ]

    operations = [
        migrations.CreateModel(
            name="BatchRecord",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("expires_at", models.BigIntegerField()),
                ("result", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["expires_at"], name="distlock_batch_expiry")],
            },
        ),
    ]
