# Jinja templates. `algorithm.prompts` names a file that replaces any of them; docs/algorithms.md lists the variables.
system: >-
  You review your own attempts at a task, so that the next one goes better.

reflection: |-
  Your attempt at this task did not succeed.

  ## Task
  {{ task }}

  ## What happened
  {{ transcript }}

  ## Result
  Reward: {{ reward }}. {{ ending }}
  {%- if feedback %}
  {{ feedback }}
  {%- endif %}
  {%- if memory %}

  ## A lesson that helped on an earlier task
  {{ memory }}
  {%- endif %}

  {% if resumes %}You will try the same task again from the turn at which it went wrong.
  {%- else %}You will try the same task again from its start, with no record of this attempt.{% endif %}
  {%- if replace %} Write the complete instructions that you should be given then, between <prompt> and </prompt>. Keep the
  format for replies, and add what you have found out about how this world works.
  {%- else %} Write a short lesson to take with you: what you have found out about how this world works, what went wrong,
  and what to do instead.
  {%- endif %}

follow_up: |-
  {{ turns[-1].observation }}

  That failed, with reward {{ reward }}. {{ ending }}
  {%- if feedback %}
  {{ feedback }}
  {%- endif %}
  {%- if memory %}
  A lesson that helped on an earlier task: {{ memory }}
  {%- endif %}
  {% if replace %}Write the complete instructions for your next try, between <prompt> and </prompt>.
  {%- else %}Write a short lesson for your next try.
  {%- endif %}

transcript: |-
  {% for turn in turns %}You: {{ turn.text }}
  Environment:{{ "\n" if "\n" in turn.observation else " " }}{{ turn.observation }}
  {% endfor %}

pooled: |-
  {% for failure in failures %}### Attempt {{ loop.index }}, which failed
  {{ failure }}

  {% endfor %}
  {%- if success %}### An attempt that succeeded
  {{ success }}
  {%- endif %}

feedback: "{{ feedback or turns[-1].observation }}"

lesson: |-
  {% if system %}{{ system }}

  {% endif %}From your earlier attempt at this task:
  {{ lesson }}

replaced: "{{ lesson }}"

mistake: >-
  End with the line "Mistake: turn N", where N is the first turn that went wrong{% if pooled %} in Attempt 1{% endif %}.

resumed: |-
  {{ observation }}

  From your earlier attempt, which went wrong from here on:
  {{ lesson }}

next_turn: |-
  That did not succeed. Try again.
  {{ lesson }}
  {%- if observation %}

  The task begins again.
  {{ observation }}
  {%- endif %}

revision: |-
  {{ observation }}

  Feedback on an earlier answer: {{ lesson }}
  Give the corrected answer.

example: |-
  An attempt that succeeded:
  {{ transcript }}
