"""`edgefuse serve`: readings and feedback from MQTT in, decisions out."""
