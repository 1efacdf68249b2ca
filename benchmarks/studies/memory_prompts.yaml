# The bare prompts, with the memory put before the transcript.
system: ""
transcript: "{{ observation }} {% for turn in turns %}{{ turn.text }} {{ turn.observation }} {% endfor %}"
reflection: "{{ memory }} {{ transcript }} reflect"
lesson: "{{ lesson }}"
