"""An async environment with chat messages, tools of its own, and a reward at each step."""

import asyncio
import json
import random

ITEM = {"type": "object", "properties": {"item": {"enum": ["tea", "rice", "oil"]}}, "required": ["item"]}


class Shop:
    system = "You are a careful shopper."
    max_steps = 5
    tools = (
        {"name": "price", "description": "Look up an item's price.", "parameters": ITEM},
        {"name": "buy", "description": "Buy an item, and leave.", "parameters": ITEM},
    )

    async def reset(self, *, seed: int) -> tuple:
        self.prices = dict(
            zip(("tea", "rice", "oil"), random.Random(seed).sample(range(1, 10), 3), strict=True)
        )
        return [{"role": "user", "content": "Buy the cheapest of tea, rice and oil."}], {}

    async def step(self, action: str) -> tuple:
        await asyncio.sleep(0.001)  # Here you would call your own service.
        try:
            call = json.loads(action)
            price = self.prices[call["arguments"]["item"]]
        except (ValueError, LookupError, TypeError):
            return "Call price or buy, with an item.", -0.1, False, False, {}
        if call.get("name") != "buy":
            return f"It costs {price}.", -0.02, False, False, {}
        cheapest = price == min(self.prices.values())
        return "Bought.", float(cheapest), True, False, {"success": cheapest}
