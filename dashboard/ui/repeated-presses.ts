const BUTTON = "button, .button";

function drop(event: Event): void {
  event.preventDefault();
  event.stopImmediatePropagation();
}

/**
 * Makes a double click, or a held Enter, one press of a button. By the second click another control may be under the
 * pointer, such as Resume in the place of Drain, so the rest of the clicks reach nothing at all.
 */
export function ignoreRepeatedPresses(): void {
  const onButton = ({ target }: Event): boolean => target instanceof Element && target.closest(BUTTON) !== null;
  let beganOnButton = false;
  for (const type of ["mousedown", "click"] as const) {
    addEventListener(
      type,
      (event) => {
        if (event.detail === 1) beganOnButton = onButton(event);
        else if (event.detail > 1 && beganOnButton) drop(event);
      },
      true,
    );
  }
  // A held Enter would also submit the dialog that it has just opened, from its first field.
  addEventListener(
    "keydown",
    (event) => {
      const inForm = event.target instanceof HTMLInputElement && event.target.form !== null;
      if (event.repeat && event.key === "Enter" && (inForm || onButton(event))) drop(event);
    },
    true,
  );
}
