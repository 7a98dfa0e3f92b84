// The second click of a double click can hit a control on the next page. `detail` is the click
// count, so ignore a repeated click if this page did not receive the first one.
let hasReceivedClick = false;

addEventListener("click", (event) => {
  if (event.detail > 1 && !hasReceivedClick) event.preventDefault();
  else hasReceivedClick = true;
});
