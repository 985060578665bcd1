package run

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

// TestOnFUSE runs the package's other tests again, with their temporary directories on a mount.
func TestOnFUSE(t *testing.T) {
	mount := storetest.Mount(t, t.TempDir())
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.short", "-test.skip", t.Name())
	cmd.Env = append(os.Environ(), "TMPDIR="+mount, "GOTMPDIR="+mount)
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	must.OK(t, cmd.Start())
	t.Parallel() // This waits for the sequential tests, so the child, which mostly waits too, is started first.
	if err := cmd.Wait(); err != nil {
		t.Fatalf("%v\n%s", err, &output)
	}
}

// stride thins out the long loops under -short, as on a slow mount.
func stride() int {
	if testing.Short() {
		return 7
	}
	return 1
}
