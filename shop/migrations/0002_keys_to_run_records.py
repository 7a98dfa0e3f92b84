import json
from hashlib import blake2b
from typing import Any

from django.db import migrations


def record_used_forms(apps: Any, schema_editor: Any) -> None:
    """Convert each `LedgerEntry.key` to a `RunRecord`, so that resubmissions stay idempotent."""
    alias, record = schema_editor.connection.alias, apps.get_model("distlock.RunRecord")
    for entry in apps.get_model("shop.LedgerEntry").objects.using(alias).exclude(key=None):
        name = f"shop.form:{entry.wallet_id}:{entry.key}"
        record.objects.using(alias).create(
            id=blake2b(json.dumps([name]).encode(), digest_size=16).hexdigest(),
            name=name,
            result=json.dumps({"tuple": [{"Decimal": str(entry.amount)}, entry.memo]}).encode(),
            ran_at=entry.posted_at,
        )


class Migration(migrations.Migration):
    dependencies = [("distlock", "0002_run_record"), ("shop", "0001_initial")]

    operations = [
        migrations.RunPython(record_used_forms, migrations.RunPython.noop),
        migrations.RemoveConstraint(model_name="ledgerentry", name="shop_one_entry"),
        migrations.RemoveField(model_name="ledgerentry", name="key"),
    ]
