"""Programs that use attrs."""

import attrs

from tests.differential.runner import main
from tests.differential.table import Items, program


@attrs.frozen(cache_hash=True)
class Account:
    name: str = attrs.field(converter=str.title)
    balance: int = attrs.field(default=0, validator=attrs.validators.ge(0))
    tags: tuple = attrs.Factory(tuple)


@program
def evolved_instances():
    def deposit(account):
        defaults = [field.default is attrs.NOTHING for field in attrs.fields(Account)]
        return attrs.evolve(account, balance=5), attrs.asdict(account), account in {Account("ann")}, defaults

    return Items(deposit, [Account("ann"), Account("bo", 2)])


@program
def failed_validator():
    return Items(lambda balance: Account("ann", balance), [1, -1], raises=True)


@program
def assignment_to_a_frozen_instance():
    return Items(lambda account: setattr(account, "balance", 1), [Account("ann")], raises=True)


if __name__ == "__main__":
    main()
