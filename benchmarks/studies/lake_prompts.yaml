# The reflector of the FrozenLake study reads the first board and the feedback on the last move.
system: ""
reflection: "{{ observation }} {{ feedback }} reflect"
lesson: "{{ system }} {{ lesson }}"
