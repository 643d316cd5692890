FROM base
COPY travel.py hotels.json /opt/travel/
