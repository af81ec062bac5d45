"""Pictures and sounds, from any form in which they come, into the arrays that models take."""

from edgefuse.media.needs import Needs
from edgefuse.media.picture import Picture
from edgefuse.media.sound import Sound
from edgefuse.media.stream import SoundStream

__all__ = ["Needs", "Picture", "Sound", "SoundStream"]
