# shellcheck shell=bash
# Loads every shared helper.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=scripts/lib/cache.sh
source "$TCX_CHECKOUT/scripts/lib/cache.sh"
# shellcheck source=scripts/lib/tools-root.sh
source "$TCX_CHECKOUT/scripts/lib/tools-root.sh"
# shellcheck source=scripts/lib/tools-run.sh
source "$TCX_CHECKOUT/scripts/lib/tools-run.sh"
# shellcheck source=scripts/lib/vsock-backend.sh
source "$TCX_CHECKOUT/scripts/lib/vsock-backend.sh"
