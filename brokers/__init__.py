"""Brokers move bytes and headers. `contract` says what each of them guarantees."""

from semel.brokers.contract import Broker, BrokerOptions
from semel.drivers.urls import adapter

_ADAPTERS = {
    "amqp": "semel.brokers.rabbitmq",
    "amqps": "semel.brokers.rabbitmq",
    "redis": "semel.brokers.redis_streams",
    "rediss": "semel.brokers.redis_streams",
    "redis+sentinel": "semel.brokers.redis_streams",
    "rediss+sentinel": "semel.brokers.redis_streams",
    "sqlite": "semel.brokers.embedded",
}


def broker_for(url: str, options: BrokerOptions) -> Broker:
    """The broker at `url`. It connects on first use."""
    broker: Broker = adapter("broker", url, _ADAPTERS).create(url, options)
    return broker
