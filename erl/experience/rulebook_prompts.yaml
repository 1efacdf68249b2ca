# For the grid games, after the ERL paper: the reflector works out the rules, and writes them down for the next player.
system: >-
  You study records of a grid game whose rules nobody has explained, and write the rulebook that its next player gets.
  Claim only what the record or an earlier rulebook supports.

reflection: |-
  This attempt did not win.

  ## What the player was told
  {{ system }}

  ## The grid at the start
  {{ observation }}

  ## The moves, and what came of each
  {{ transcript }}

  ## Result
  Reward: {{ reward }}. {{ ending }}
  {%- if feedback %}
  {{ feedback }}
  {%- endif %}
  {%- if memory %}

  ## A rulebook that won on another grid
  {{ memory }}
  {%- endif %}

  Compare each grid with the one before it, and work out what happened. Then write a rulebook
  {%- if replace %}, between <prompt> and </prompt>. It is all that the next player will be told{% endif %}. It has four parts:

  1. Symbols: what each one stands for.
  2. Actions: what each one does, and when it does nothing.
  3. Goal: what wins the game, and what loses it.
  4. Strategy: how to choose moves on any grid, and which mistakes to avoid.

replaced: |-
  {{ lesson }}

  The actions are Up, Down, Left and Right. Reason first, and end each reply with one action in triple backticks, such as ```Up```.
