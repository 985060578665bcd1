package run

import (
	"os"
	"os/exec"
	"testing"

	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

// TestOnFUSE runs the package's other tests again, with their temporary directories on a mount.
func TestOnFUSE(t *testing.T) {
	t.Parallel()
	mount := storetest.Mount(t, t.TempDir())
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.short", "-test.skip", t.Name())
	cmd.Env = append(os.Environ(), "TMPDIR="+mount, "GOTMPDIR="+mount)
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

// stride thins out the long loops under -short, as on a slow mount.
func stride() int {
	if testing.Short() {
		return 7
	}
	return 1
}
