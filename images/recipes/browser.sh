# The `browser` template. This comes after the file of browser/ and before base.sh.
export more_packages=chromium-headless-shell,chromium-sandbox,libnss3-tools,fonts-dejavu-core
export more_setup='
    install -D --mode 755 server.py "$1/usr/local/bin/coppice-browser"
    rm server.py'
