# The `code-interpreter-v1` template. This comes after the files of interpreter/ and before base.sh.
export more_packages=python3-ipykernel,python3-jupyter-client,python3-matplotlib,python3-pandas,python3-pip
export more_setup='
    install -D --mode 644 --target-directory "$1/opt/interpreter" server.py coppice_kernel.py
    rm server.py coppice_kernel.py
    # The sandbox is the environment, so pip may install into it.
    rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
    chroot "$1" su user --command "python3 -c \"import matplotlib.font_manager\""'
