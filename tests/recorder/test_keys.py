"""Creating and revoking keys, and keeping a home's keys in step with the store."""

import math
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.formats.backup import BackupReader, write_backup
from playhead.proxy.keys import KeyRing
from playhead.recorder.key_sync import sync_keys
from playhead.recorder.keys import KeyManager, OtherProjectError
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.keys import NewKey, new_secret
from playhead.schemas.settings import Config, StoreSettings
from playhead.store.database import StoreError
from playhead.store.keys import get_stored_keys, store_keys
from support.http import dead_port

SHOP_ADMIN = Caller("shop-admin", "admin", "shop")


def manage(home, caller=OWNER):
    return KeyManager(home, Config(), caller)


def works(home, created):
    return KeyRing(home).find(created.key) is not None


@pytest.fixture
def store(engine):
    engine.execute("TRUNCATE TABLE access_keys")
    return engine


def test_only_a_hash_is_kept_in_a_private_file(home):
    created = manage(home).create(NewKey("bot", "view", "shop", 2.5, 1000))
    key = KeyRing(home).find(created.key)
    assert (key.caller, key.day_budget_usd, key.created_by) == (Caller("bot", "view", "shop"), 2.5, "owner")
    assert created.describe_budgets() == "$2.50 a day, $1,000.00 a month"
    assert not [path for path in home.path.rglob("*") if path.is_file() and created.key.encode() in path.read_bytes()]
    assert stat.S_IMODE(home.keys.stat().st_mode) == 0o600
    assert key.digest not in repr(manage(home).summarize())


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (NewKey(""), "a key's name has"),
        (NewKey("lead@example.com"), "a key's name has"),
        (NewKey("bot\n"), "a key's name has"),
        (NewKey("x" * 65), "a key's name has"),
        (NewKey("Owner"), "audit log"),
        (NewKey(new_secret()), "looks like a key's secret"),
        (NewKey("bot", project="Shop"), "project's name"),
        (NewKey("bot", project=""), "project's name"),
        (NewKey("bot", day_budget_usd=-1), "cannot be a budget"),
        (NewKey("bot", day_budget_usd=math.nan), "cannot be a budget"),
        (NewKey("bot", month_budget_usd=math.inf), "cannot be a budget"),
    ],
)
def test_a_bad_key_is_refused(home, new, message):
    with pytest.raises(PlayheadError, match=message):
        manage(home).create(new)
    assert manage(home).read() == []


def test_a_name_is_taken_until_its_key_is_revoked(home):
    old = manage(home).create(NewKey("bot"))
    with pytest.raises(PlayheadError, match="already has a key"):
        manage(home).create(NewKey("bot"))
    assert manage(home).revoke("bot") == manage(home).revoke("bot")
    new = manage(home).create(NewKey("bot"))
    assert (works(home, old), works(home, new)) == (False, True)


def test_keys_that_are_created_at_once_are_all_kept(home):
    with ThreadPoolExecutor(4) as pool:
        created = list(pool.map(lambda number: manage(home).create(NewKey(f"bot-{number}")), range(4)))
    assert all(works(home, key) for key in created)


def test_an_admin_of_one_project_finds_nothing_of_another(home):
    other = manage(home).create(NewKey("bot", project="hr"))
    with pytest.raises(NotFoundError):
        manage(home, SHOP_ADMIN).revoke("bot", "hr")
    with pytest.raises(OtherProjectError):
        manage(home, SHOP_ADMIN).create(NewKey("spy", project="hr"))
    with pytest.raises(OtherProjectError):
        manage(home, SHOP_ADMIN).restore(manage(home).read())
    own = manage(home, SHOP_ADMIN).create(NewKey("bot"))
    assert [(key.project, key.created_by) for key in manage(home, SHOP_ADMIN).summarize().keys] == [
        ("shop", "shop-admin")
    ]
    assert manage(home, SHOP_ADMIN).read_for_backup() == []

    with pytest.raises(PlayheadError, match="hr, shop each have"):
        manage(home).revoke("bot")
    manage(home, SHOP_ADMIN).revoke("bot")
    assert (works(home, other), works(home, own)) == (True, False)


def test_a_backup_brings_keys_to_a_new_home_and_undoes_no_revocation(home, tmp_path):
    kept = manage(home).create(NewKey("kept"))
    leaked = manage(home).create(NewKey("leaked"))
    with write_backup(tmp_path / "backup.zip") as backup:
        backup.add_keys(manage(home).read_for_backup())
        backup.finish([])
    manage(home).revoke("leaked")
    with BackupReader(tmp_path / "backup.zip") as backup:
        saved = backup.read_keys()

    assert manage(home).restore(saved) == []
    assert not works(home, leaked)
    assert manage(home).restore([replace(key, role="admin") for key in saved]) == []
    assert KeyRing(home).find(kept.key).role == "send"
    new_home = Home(tmp_path / "new")
    assert [key.name for key in manage(new_home).restore(saved)] == ["kept", "leaked"]
    assert manage(new_home).restore(manage(home).read_for_backup()) == []
    assert (works(new_home, kept), works(new_home, leaked)) == (True, False)


def test_a_backup_with_damaged_keys_says_so(tmp_path):
    with write_backup(tmp_path / "backup.zip") as backup:
        backup.finish([])
    with zipfile.ZipFile(tmp_path / "backup.zip", "a") as archive:
        archive.writestr("keys.jsonl", '{"name": "bot"}\n')
    with BackupReader(tmp_path / "backup.zip") as backup, pytest.raises(PlayheadError, match=r"keys\.jsonl .* damaged"):
        backup.read_keys()


def test_a_stale_instance_cannot_undo_a_revocation(home, tmp_path, store):
    stale = Home(tmp_path / "stale")
    created = manage(home).create(NewKey("bot"))
    sync_keys(home, store)
    sync_keys(stale, store)
    assert works(stale, created)

    manage(home).revoke("bot")
    sync_keys(home, store)
    store_keys(store, manage(stale).read())
    store.execute("OPTIMIZE TABLE access_keys FINAL")
    sync_keys(stale, store)
    assert not works(stale, created)


def test_a_home_and_a_store_each_restore_what_the_other_has_lost(home, tmp_path, store):
    active = manage(home).create(NewKey("active"))
    revoked = manage(home).create(NewKey("revoked"))
    shutil.copy(home.keys, tmp_path / "old.json")
    manage(home).revoke("revoked")
    sync_keys(home, store)
    assert get_stored_keys(store) == manage(home).read()

    for lose in (home.keys.unlink, lambda: shutil.copy(tmp_path / "old.json", home.keys)):
        lose()
        sync_keys(home, store)
        assert (works(home, active), works(home, revoked)) == (True, False)


def test_namesakes_from_two_instances_are_revoked_together(home, tmp_path, store):
    other = Home(tmp_path / "other")
    created = [manage(instance).create(NewKey("bot")) for instance in (other, home)]
    sync_keys(other, store)
    sync_keys(home, store)
    manage(home).revoke("bot")
    assert not any(works(home, key) for key in created)


def test_a_change_that_has_not_reached_a_shared_store_is_never_reported_as_done(home):
    with dead_port() as port:
        config = Config(StoreSettings(f"http://127.0.0.1:{port}/playhead"))
        created = KeyManager(home, config, OWNER).create(NewKey("bot"))
        assert "cannot be reached" in created.warning
        assert works(home, created)
        assert "only the keys that this instance knows" in KeyManager(home, config, OWNER).summarize().warning
        with pytest.raises(StoreError):
            KeyManager(home, config, OWNER).read_for_backup()
        with pytest.raises(StoreError, match="still works on every instance with another home"):
            KeyManager(home, config, OWNER).revoke("bot")
    assert not works(home, created)
