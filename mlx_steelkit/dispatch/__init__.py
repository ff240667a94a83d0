"""From a chip and a problem to a Plan. Nothing here touches an array."""
