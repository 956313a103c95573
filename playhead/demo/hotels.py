"""The travel agent's tools. Each city's booking service fails in a way of its own."""

import json
import zlib
from collections import Counter

_NAMES = ("Grand", "Harbour", "Garden")


class Hotels:
    def __init__(self) -> None:
        self._bookings: Counter[str] = Counter()

    def get_weather(self, city: str) -> str:
        number = zlib.crc32(city.encode())
        return f"{12 + number % 14}°C, {('sunny', 'cloudy', 'light rain')[number % 3]}"

    def search_hotels(self, city: str) -> str:
        price = 90 + zlib.crc32(city.encode()) % 60
        found = [{"hotel": f"{name} {city}", "eur_per_night": price + 25 * at} for at, name in enumerate(_NAMES)]
        return json.dumps([] if city == "Atlantis" else found, ensure_ascii=False)

    def book_hotel(self, hotel: str, nights: int) -> str:
        city = hotel.partition(" ")[2]
        self._bookings[city] += 1
        reference = f"{zlib.crc32(f'{hotel} {self._bookings[city]}'.encode()):08X}"
        if city == "Reykjavik":
            raise ConnectionError("the booking service closed the connection")
        if city in ("Venice", "Naples"):
            return f"Error: 503, the booking service is unavailable (request {reference})"
        if city == "Madrid" and self._bookings[city] == 1:
            return "Error: timed out after 30 s"
        if city in ("Oslo", "杭州") and self._bookings[city] == 1:
            return "Error: no rooms left" if city == "Oslo" else "预订失败：该酒店已满房"
        return json.dumps({"booked": hotel, "nights": nights, "reference": reference}, ensure_ascii=False)
