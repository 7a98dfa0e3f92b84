from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("distlock", "0002_run_record"),
    ]

    operations = [
        migrations.CreateModel(
            name="OutboxMessage",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("destination", models.CharField(max_length=200, verbose_name="destination")),
                ("task_name", models.TextField(verbose_name="task")),
                ("task_id", models.TextField(verbose_name="task id")),
                ("payload", models.BinaryField()),
                ("tenant", models.TextField(verbose_name="tenant")),
                ("created_at", models.DateTimeField(verbose_name="created at")),
                ("due_at", models.BigIntegerField()),
                ("attempts", models.IntegerField(verbose_name="failed attempts")),
                ("claim_token", models.CharField(max_length=32)),
                ("last_error", models.TextField(verbose_name="last error")),
            ],
            options={
                "verbose_name": "outbox message",
                "verbose_name_plural": "outbox messages",
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        fields=["destination", "attempts", "due_at"], name="distlock_outbox_due"
                    )
                ],
            },
        ),
    ]
